"""One reader for each foreign format. `legato.corpus.detect` lists them."""
