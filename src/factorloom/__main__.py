from factorloom.cli.app import run

run()
