"""`accmon run`, and what `free` and the Python API share with it. launch.py is the way in.

plan                                    what was asked for
pool, chooser, queue                    which devices, waiting for them, and the claim
supervisor, signal_observer, survivors  the command's process, on Linux; portable, elsewhere
tracker, summary, report                how it used the devices
causes, ending                          why it failed; remembering its end, and sending it
"""
