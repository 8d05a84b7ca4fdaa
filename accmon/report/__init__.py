"""`accmon report`: as text, JSON, CSV and a page.

1. `merge` joins the files into one record for each machine, with `machines`, `slices` and `runs`.
2. `contents` applies the filters. `holdings` works out when each job held each device.
3. `summary` adds that up by user, job name and host. `notices` finds gaps, findings and events.
4. `text` and `html` show the summary, in the words of `sentences`. `data` writes JSON and CSV.

An account holds a job's or a device's totals. A piece is a host's accounts as a recording stores
them, usually for a minute or an hour.
"""
