"""The side experiments. Each module has `run(workspace, study) -> Section`."""
