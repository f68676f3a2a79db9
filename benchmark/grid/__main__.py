from benchmark import command

command.run("benchmark.grid.main")
