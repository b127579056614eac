from opsem.cli import main

main(prog_name="opsem")
