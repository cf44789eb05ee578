"""The files that the page offers. Each has the complete plan that the page shows."""

from pathlib import Path
from tempfile import TemporaryDirectory

import pangusim
from pangusim.report.content import summaries
from pangusim.ui.call import Answer, Call
from pangusim.ui.values import scenario_of


def download(call: Call) -> Answer:
    """The name and text of the `scenario`, the `report`, the `trace`, or the launch script of the named framework."""
    kind, estimate = call.option("kind"), pangusim.estimate(scenario_of(call.request.values, call.files))
    if kind == "scenario":
        return {"name": "scenario.yaml", "text": summaries.scenario_yaml(estimate.scenario)}
    if kind not in ("report", "trace"):
        launch = pangusim.export_launch(estimate.scenario, kind, call.progress)
        return {"name": f"launch-{launch.framework}.sh", "text": launch.script, "notes": launch.warnings}
    with TemporaryDirectory(dir=call.files.uploads) as folder:
        path = Path(folder) / ("report.html" if kind == "report" else "trace.json")
        if kind == "report":
            estimate.write_report(path, "pangusim estimate scenario.yaml --report report.html")
        else:
            pangusim.write_trace(estimate.scenario, path)
        return {"name": path.name, "text": path.read_text(encoding="utf-8")}
