from kfm_dagster.cli.main import main

main(prog_name="kfm")
