"""A strategy turns a plan into a schedule, and touches no tensor. The cost model chooses among them."""
