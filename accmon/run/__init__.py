"""`accmon run`, `free` and `queue`, and what the Python API shares with them. Start at launch.py.

plan                         what was asked for
pool, shares, gaps           which devices would do just now, and why the others would not
chooser, lab                 waiting for them, on this host or on others
queue                        a run's place in line, and its claim on the devices that it got
supervisor, signal_observer  starting the command and passing signals on to it, on Linux
ancestor, survivors          letting py-spy read it, and waiting for what it leaves running
portable                     the supervisor and the claim's holder, on macOS and Windows
tracker, causes              how the command used the devices, and why it failed
summary, report, ending      telling that: on stderr, in `--report`, and to `--notify` and `queue`
listing, listing_text        `accmon queue`

A claim is what the user sees as a reservation. system/claims.py says how claims are stored.
"""
