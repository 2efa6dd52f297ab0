"""Updates a codebook of photographs on pages of text: python update.py PHOTOS"""

from common import DEVICE, extract_patches, format_quality, print_row, render_text_pages, split_photographs, time_call
from tokenization_pixel import fit_codebook, update_codebook

if __name__ == "__main__":
    fit_images, held_out = split_photographs()
    text_pages = render_text_pages(200, 0, max_lines=30)
    photo_patches = extract_patches(held_out)
    page_patches = extract_patches(render_text_pages(50, 1, max_lines=30))
    original = fit_codebook(fit_images, 4096, device=DEVICE)
    original_codes = original.encode_patches(photo_patches)
    print_row("Update", "Seconds", "Pages: PSNR", "worst", "codes", "Photographs: PSNR", "worst", "codes", "same code")
    print_row("None", "", format_quality(original, page_patches), format_quality(original, photo_patches), "")
    for options in ({"grow": 1024}, {"refine": True}, {"grow": 1024, "refine": True}):
        updated, seconds = time_call(update_codebook, original, text_pages, device=DEVICE, **options)
        unchanged_fraction = (updated.encode_patches(photo_patches) == original_codes).double().mean()
        print_row(
            options,
            f"{seconds:.0f}",
            format_quality(updated, page_patches),
            format_quality(updated, photo_patches),
            f"{unchanged_fraction:.1%}",
        )
