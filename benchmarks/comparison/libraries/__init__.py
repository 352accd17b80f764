"""One module for each benchmarked library. Each runs in that library's own virtual environment."""
