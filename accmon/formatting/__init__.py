"""How values and text read on a screen: units, durations and cell widths."""
