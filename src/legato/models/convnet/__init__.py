"""wav2letter's streaming ConvNets, built from the lines of an `.arch` file."""
