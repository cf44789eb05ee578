"""One exchange simulated flow by flow: a case file's demand, or a scenario's expert dispatch."""
