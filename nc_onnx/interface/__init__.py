"""What a model's inputs and outputs mean. No other package reads a meaning into their names.

| Module | Answers |
|---|---|
| `signature` | What each input accepts, which holds the tokens, and which follow from them |
| `derived` | The values of the inputs that follow from the tokens: masks, positions, empty caches |
| `padding` | Which positions of a tensor are padding |
| `caches` | Which inputs and outputs are key/value caches, and which output feeds which input |
| `state` | Which other inputs are fed from earlier outputs |
| `vocabulary` | Whether a model predicts tokens, and how many there are |
| `wiring` | Which files of a folder are an encoder and its decoder, and what passes between them |
| `images` | Which input takes an image, and in what layout |
| `audio` | Which input takes sound, and along which axis |
| `pairs` | Whether a model reads two texts at once |
| `tokens` | Which token pads a text, and how long a text may be |
| `model_files` | What the settings files beside a model declare |
"""
