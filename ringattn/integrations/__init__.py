"""Context parallelism for whole models. Optional packages load only when they are used."""
