from accmon.cli.run import free as main  # noqa
