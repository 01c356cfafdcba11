"""`attention`: check the arguments, choose a strategy and a kernel, and call one operator."""
