"""Tacotron (Wang et al. 2017) and Tacotron 2 (Shen et al. 2018), as Mozilla TTS and Coqui TTS train them."""
