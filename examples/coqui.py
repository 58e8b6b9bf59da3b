"""coqui-tts's own VITS and Glow-TTS on Legato's loop, at a small size.

legato train examples/coqui.py:vits --train LJSpeech --out runs/vits train.steps=100 batch.seconds=12
"""

from TTS.tts.configs.glow_tts_config import GlowTTSConfig
from TTS.tts.configs.vits_config import VitsArgs, VitsConfig
from TTS.tts.models.glow_tts import GlowTTS
from TTS.tts.models.vits import Vits

import legato


def vits():
    sizes = VitsArgs(
        hidden_channels=32,
        hidden_channels_ffn_text_encoder=64,
        num_layers_text_encoder=1,
        num_layers_posterior_encoder=2,
        num_layers_flow=1,
        upsample_initial_channel_decoder=32,
        spec_segment_size=8,
        periods_multi_period_discriminator=[],
    )
    return legato.CoquiTask(Vits(VitsConfig(model_args=sizes, text_cleaner="english_cleaners", lr_gen=0.002)))


def glow_tts():
    encoder = {"kernel_size": 3, "dropout_p": 0.1, "num_layers": 1, "num_heads": 2, "hidden_channels_ffn": 64}
    config = GlowTTSConfig(
        hidden_channels_enc=32,
        hidden_channels_dec=32,
        hidden_channels_dp=32,
        num_flow_blocks_dec=2,
        encoder_params=encoder,
        data_dep_init_steps=2,
        text_cleaner="english_cleaners",
        lr=0.003,
    )
    return legato.CoquiTask(GlowTTS(config))
