"""The live view.

`feed` brings snapshots into `state`, `drawing/` makes lines of that, and `screens/` are the pages
that `app` switches between. `first_frame` draws before Textual is loaded, and `patch` sends only
the cells that changed.
"""
