"""Other people's trainers, set up as their documentation shows, for the doctor to watch."""
