"""Results as Markdown."""


def format_number(value, digits=3):
    """Round to significant digits, without an exponent."""
    return f"{float(f'{value:.{digits}g}'):,g}"


def format_header(variant_names=()):
    names = ["NumPy", "torch", "Fastest peer", "Its time", "Ratio", "Goal", *variant_names]
    alignments = ["---" if name == "Fastest peer" else "--:" for name in names]
    return f"| Work (times in ms) | {' | '.join(names)} |\n|---|{'|'.join(alignments)}|"


def format_row(result, variant_names=()):
    peer, target = result.fastest_peer, ""
    if result.floor is not None:
        target = f"{result.floor:g}x" + " **missed**" * result.is_target_missed
    cells = [
        result.name,
        format_number(1e3 * result.numpy),
        format_number(1e3 * result.torch),
        peer,
        format_number(1e3 * result.peers[peer]),
        f"{format_number(result.ratio, 2)}x",
        target,
    ]
    for name in variant_names:
        cells.append(format_number(1e3 * result.variants[name], 2) if result.variants else "")
    return f"| {' | '.join(cells)} |"
