from accmon.cli.main import run

run()
