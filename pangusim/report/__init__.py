"""Reports: one description, written as an offline HTML file or as Markdown with images.

    from pangusim.report.content import estimate_sections
    from pangusim.report.content import summaries
    from pangusim.report.content.charts import Line, Lines
    from pangusim.report.content.document import Column, Headline, Report, Section, Table, command_line
    from pangusim.report.output import write_report

    report = Report(
        title="How long 15T tokens take",
        subtitle=summaries.job(best.scenario),
        answer=["Use 8,192 devices: 54 days.", summaries.how_fast(best), summaries.how_sure(best)],
        headlines=[Headline("Days", "54", "80% range 47 to 62"), *estimate_sections.headlines(best)],
        sections=[
            Section("Days against devices", [
                "A paragraph.",
                Lines("Days to train", "Devices", "Days", [Line("Days", x, y, low=low, high=high)]),
                Table("sizes", "Every size", frame, {"devices": Column("Devices", ",d"), ...}),
            ]),
            *estimate_sections.sections(best),
            estimate_sections.scenario_section(best.scenario),
        ],
        assumptions=summaries.assumptions(best),
        warnings=best.warnings,
        command=command_line("capacity", path, tokens="15T", set=settings, report=file),
    )
    write_report(report, file)  # and report.frames()["sizes"] is the DataFrame

Give plain text everywhere: the writers escape it. The one piece of markup is `code` in backticks, in
sentences. Keep numbers as numbers in frames; a `Column` says how the page shows them.

    document   Report, Section, Headline, Table, Column, Code, command_line
    charts     Bars, Scatter, Lines, Timeline; `palette` has their colours
    words      sentences about an Estimate (light enough for the terminal)
    pieces     charts, tables and whole sections about an Estimate
    tables     to_csv, which never writes a formula
    output     write_report

This module imports nothing, so that commands pay only for what they use.
"""
