"""Render tables as Markdown and LaTeX, with every cell escaped."""

import re

from yeasayer.reporting.cells import FormattedTable

# Includes GitHub's extensions: table bars, mathematics, emoji codes and bare links.
_MARKDOWN_SYNTAX = re.compile(r"[\\`*_\[\]<>|&~$:@]|(?<=www)\.", re.IGNORECASE)
_LATEX_ESCAPES = str.maketrans(
    {
        **{symbol: rf"\{symbol}" for symbol in "&%$#_{}"},
        # A row that began with one of these would be read as an option of the line break before.
        **{symbol: f"{{{symbol}}}" for symbol in "[*"},
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "`": r"\textasciigrave{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "\n": " ",
        # Symbols in our reports that pdfLaTeX lacks.
        "−": "$-$",
        "≤": r"$\leq$",
        "≥": r"$\geq$",
        "′": "$'$",
        "Δ": r"$\Delta$",
        "μ": r"$\mu$",
        "ρ": r"$\rho$",
        "α": r"$\alpha$",
    }
)


def render_markdown_table(table: FormattedTable) -> str:
    alignments = ["--:" if is_numeric else ":--" for is_numeric in table.numeric_mask]
    rows = [
        [f"{escape_markdown(cell.text)} {cell.interval}".rstrip() for cell in row]
        for row in table.rows
    ]
    lines = [
        f"| {' | '.join(row)} |"
        for row in ([*map(escape_markdown, table.titles)], alignments, *rows)
    ]
    return "\n".join([*lines, *(f"\n{escape_markdown(remark)}" for remark in table.remarks)]) + "\n"


def render_latex_table(table: FormattedTable) -> str:
    """Render a `tabular` environment for the booktabs package."""
    wrap_mask = [table.has_long_text(index) for index in range(len(table.titles))]
    paragraph_spec = rf"p{{{0.4 if sum(wrap_mask) < 2 else 0.6 / sum(wrap_mask):.2f}\linewidth}}"
    column_spec = "".join(
        paragraph_spec if is_wrapped else "r" if is_numeric else "l"
        for is_wrapped, is_numeric in zip(wrap_mask, table.numeric_mask, strict=True)
    )
    rows = [[_escape_latex(str(cell)) for cell in row] for row in table.rows]
    span = rf"\multicolumn{{{len(table.titles)}}}{{l}}"
    lines = [
        rf"\begin{{tabular}}{{{column_spec}}}",
        r"\toprule",
        " & ".join(map(_escape_latex, table.titles)) + r" \\",
        r"\midrule",
        *(" & ".join(row) + r" \\" for row in rows),
        r"\bottomrule",
        *(rf"{span}{{\footnotesize {_escape_latex(remark)}}} \\" for remark in table.remarks),
        r"\end{tabular}",
    ]
    return "\n".join(lines) + "\n"


def escape_markdown(text: str) -> str:
    return _MARKDOWN_SYNTAX.sub(r"\\\g<0>", text).replace("\n", "<br>")


def _escape_latex(text: str) -> str:
    normalized = re.sub(r"(?<![^\s\[])-(?=\d)", "−", text)
    return re.sub(r"-(?=-)", "-{}", normalized.translate(_LATEX_ESCAPES))
