"""The plan says which clips form each update; the feed brings them to the device."""
