import json

import numpy as np
import pytest
from PIL import Image

from visgraft import VisgraftError, open_dataset
from visgraft.data.shapes import aspect_ratios
from visgraft.data.views import Relabelled, Subset


def painted_coco(folder, orientation=1, **fields):
    """A photo that is stored at 40 x 20, with a white patch and a box on it in the stored pixels."""
    pixels = np.zeros((20, 40, 3), np.uint8)
    pixels[2:8, 4:14] = 255
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(pixels).save(folder / "a.jpg", exif=exif, quality=100)
    document = {
        "images": [{"id": "7", "file_name": "a.jpg", "height": 20, "width": 40, "license": 1, **fields}],
        "annotations": [{"image_id": 7, "category_id": 1, "bbox": [4, 2, 10, 6], "tokens_positive": [[0, 3]]}],
        "categories": [{"id": 1, "name": "patch"}],
    }
    (folder / "a.json").write_text(json.dumps(document))
    return open_dataset(folder / "a.json")


@pytest.mark.parametrize("orientation", [1, 5, 6, 7, 8])
def test_a_sample_around_decoded_pixels_has_its_box_on_the_patch(tmp_path, orientation):
    dataset = Relabelled(Subset(painted_coco(tmp_path, orientation), [0]), ["other", "patch"])
    image = dataset.image(0)
    sample = dataset.sample(0, image)
    rows, columns = np.nonzero(image[..., 0] > 127)
    assert sample.boxes.tolist() == [[columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]]
    assert sample.image is image and (sample.box_labels.tolist(), sample.extras) == ([1], {})
    assert aspect_ratios(dataset).tolist() == [image.shape[1] / image.shape[0]]
    with pytest.raises(VisgraftError, match="full size"):
        dataset.sample(0, image[::2, ::2])


def test_a_stated_size_that_fits_no_way_is_reported(tmp_path):
    dataset = painted_coco(tmp_path, width=50)
    with pytest.raises(VisgraftError, match="states 50 x 20"):
        dataset.sample(0, dataset.image(0))


def test_the_further_fields_of_a_caption_become_extras(tmp_path):
    dataset = painted_coco(tmp_path, caption="the patch", answer="yes", tokens_positive_eval=[[[4, 99]]], task_id=None)
    dataset[0].extras.clear()
    assert dataset[0].extras == {"answer": "yes", "tokens_positive_eval": [[[4, 9]]], "image_id": 7}
    with pytest.raises(VisgraftError, match="image 1: tokens_positive_eval is"):
        painted_coco(tmp_path, caption="the patch", tokens_positive_eval=[[4, 9]])
