"""Windows: the steps of a period as arrays by variable, and datasets of them."""
