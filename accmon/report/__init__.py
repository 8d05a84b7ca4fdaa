"""`accmon report`: as text, JSON, CSV and a page."""
