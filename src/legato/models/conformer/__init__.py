"""The Conformer encoder, with a CTC head and a transducer head."""
