# Conformer-S with a transducer head, 10.2M parameters, for 100 hours of speech or more
extends: conformer-ctc
model:
  family: conformer-transducer
