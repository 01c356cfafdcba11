"""Tools for working on ringattn. A regular package, so that no installed `scripts` can shadow it."""
