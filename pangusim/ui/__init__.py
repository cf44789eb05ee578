"""The live what-if page.

`server` answers the browser and computes nothing. It hands each request to one of the processes in `workers`, where
`tasks` names the function that answers it. The server keeps no state for a tab: the page sends its whole scenario with
every request, as the text of its fields (`values`).
"""
