"""The dependency DAG and its critical path. No I/O."""
