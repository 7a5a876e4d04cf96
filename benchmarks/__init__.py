"""Times gdjax beside its peers. Run `python -m benchmarks --help`."""
