"""Finding the runs and leads of a file of forecasts."""
