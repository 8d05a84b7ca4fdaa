"""Turns readings into styled lines of text. Nothing here knows of Textual."""
