from cloudbundle.cli import main

main(prog_name="cloudbundle")
