"""The screens of the live view. Each draws itself as lines, and knows nothing of Textual."""
