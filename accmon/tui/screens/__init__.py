"""One Textual screen for each tab, page of details and dialog."""
