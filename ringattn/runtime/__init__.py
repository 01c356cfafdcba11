"""What a schedule is, and the executor that runs one."""
