"""What a model costs to serve: steady-state prefill and decode, from the operator lists that training uses."""
