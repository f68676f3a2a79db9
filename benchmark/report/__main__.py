from benchmark import command

command.run("benchmark.report.main")
