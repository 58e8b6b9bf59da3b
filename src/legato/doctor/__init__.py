"""Says why a run is slow. It reads traces, and knows no trainer."""
