"""Reports: a result is described once, and written as an offline HTML page or as Markdown with images.

Users call `result.write_report(path)`. To give a new `Result` its report, add a module here with a function like
this one, and name it in the result's `report_builder` as "pangusim.report.sizes:sizes_report":

    from pangusim.report.content.charts import Line, Lines
    from pangusim.report.content.document import Column, Report, Section, Table

    def sizes_report(result, command=""):
        frame = result.to_frame()
        chart = Lines("Days to train", "Devices", "Days", [Line("Days", frame["devices"], frame["days"])])
        table = Table("sizes", "Every size", frame, {"devices": Column("Devices", ",d"), "days": Column("Days")})
        return Report(
            title="How long the run takes",
            answer=[result.summary()],
            sections=[Section("Days against devices", ["A paragraph.", chart, table])],
            command=command,
        )

Give plain text everywhere, because the renderers escape it. The only markup is `code` in backticks, in sentences.
Keep numbers as numbers in DataFrames, and let a `Column` say how the page shows them.

    content/   what a report can hold: `document`, `charts` and `palette`, and the shared sections and sentences
    render/    how it becomes HTML with Plotly, Markdown with matplotlib images, and CSV
    output     `write_report` and `write_chart`, which write the files
    the rest   one module for each command's report

This module imports nothing, so that a command loads only the libraries that it uses.
"""
