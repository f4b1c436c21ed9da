"""Fine-tune a refiner on unlabelled source photos, save it, and adapt with it."""

from skimage import data

from sitta_sdk import TTASegmenter, train_refiner
from sitta_sdk.adapters.zoo import load_model

demo = load_model("smp:segmenter-demo")
segmenter = TTASegmenter(demo.model, preprocess=demo.preprocess)

# Give a few hundred photos or paths of your own, and more epochs.
photos = [data.chelsea(), data.astronaut(), data.coffee()]
refiner = train_refiner(segmenter, photos, head="refiner-universal", attack_steps=2, epochs=1)
refiner.save_pretrained("my-refiner")

segmenter = segmenter.with_options(method="ref", head="my-refiner", steps=2)
print(segmenter.predict(data.chelsea()).reports[0].losses)
