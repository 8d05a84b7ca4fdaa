"""The command line. A command is a function of its name, in a module imported only when it runs."""
