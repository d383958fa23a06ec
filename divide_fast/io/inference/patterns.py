"""Patterns for the names of IDs, labels, samples and features, and for missing values."""

import re
import unicodedata
from collections.abc import Iterable

import pyarrow as pa
import pyarrow.compute as pc

WHITESPACE = " \t\r\n\0\u00a0\u200b\u3000\ufeff"
COMMENT_PREFIXES = ("#", "!", "//", "```", "sep=")

_NO_ANSWER = ("not available", "not applicable", "not evaluated", "not reported", "not collected", "not provided")
MISSING_WORDS = [
    *("", "na", "n/a", "n.a.", "nan", "-nan", "null", "<na>", "nat", "?", ".", "\\n", "missing", "'--"),
    *("#n/a", "#na", "#nv", "#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!"),
    *(f"[{word}]" for word in (*_NO_ANSWER, "unknown", "discrepancy", "pending", "completed")),
]
# These mean missing in a numeric column, but can be categories in a text column.
_DASHES = ("-", "--", "..", "...", "\u2013", "\u2014")
MISSING_NUMBER_WORDS = [*MISSING_WORDS, *_NO_ANSWER, *_DASHES, "none", "unknown", "nd", "n.d."]
NUMBER_VALUE = re.compile(r"[\s(+\-\u2212$€£¥<>]*[.,]?\d[\d.,'\s]*([eE][+-]?\d+)?[\s)%€-]*|[+-]?[iI]nf")
DATE_VALUE = (
    r"(?i)^(\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}([ T].*)?|\d{1,2}:\d\d(:\d\d.*)?"
    r"|(\d{1,2}[ -])?(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*[ .-]+(\d{1,2},? )?\d{2,4})$"
)


def _compile(pattern: str) -> re.Pattern[str]:
    """Compile a case-insensitive pattern in which a space matches any punctuation, or none."""
    return re.compile(pattern.replace(" ", r"[\W_]*"), re.IGNORECASE)


_SAMPLE = (
    "sample|subject|patient|participant|person|individual|specimen|donor|case|cell|mouse|animal"
    "|record|observation|obs|customer|user|student|respondent|document|doc|image|file"
)
_FEATURE = "gene|feature|protein|probe|probe set|transcript|peak|metabolite|analyte|otu|asv|mirna|cpg|y?orf|variable"
_ENTITY = "compound|lipid|tax(on|a)|species|genus|clade|peptide|molecule|assay|marker|antibody|pathway|snp|accession"
_KEY = "id|ids|identifier|name|names|no|nr|num|number|code|key|barcode"

# Column names.
SAMPLE_ID = _compile(rf" (({_SAMPLE}|item)s?( ({_KEY}))?|barcodes?) ")
GENERIC_ID = _compile(r" (ids?|identifier|uu?id|names?) ")
OTHER_ID = _compile(r".*([\W_](id|uuid|barcode)|(?-i:[a-z]I[dD]))\W*|id[\W_].*")
ROW_NUMBER = _compile(r" (|unnamed 0|index|idx|row( (names?|number))?|no|nr|index level 0) ")
FEATURE_ID = _compile(
    rf" ((majority |pg )?({_FEATURE})s?( ({_KEY}|symbol|groups?|family|description|accession.*))?|(hugo |hgnc )?symbol"
    r"|(ensembl|entrez|uniprot).*|(id|hybridization|composite element) ref|(entity stable|geneset|tracking) id) "
)
FEATURE_COORDINATE = _compile(r" (row |average )?(chr(om|omosome)?|m z|mzmed) ")
POSSIBLE_FEATURE_ID = _compile(rf" ({_ENTITY})s?( ({_KEY}))? ")
FEATURE_ANNOTATION = _compile(
    r" (row |average |mean |median |gene |transcript |effective |exact |molecular |mol |adj |neutral )?"
    r"(chr(om|omosome)?|start|end|stop|strand|pos|position|length|description|gc|m z|mz(med|min|max)?|mass|g?weight|mw"
    r"|rt(med|min|max)?|ret(ention)? (time|index)|ri|charge|score|coverage|(unique )?peptides|psms|pubchem|cas|tax id"
    r"|(p|q) (val|value|adj)|fdr|log2? (fc|fold change)|base mean|total|sum|mean|average)"
    rf"( (min|sec|s|bp|k?da))? |.*[\W_](p value|detection pval|id)|{FEATURE_ID.pattern}"
)
LABEL = _compile(
    r"((true|real|gt|class|cluster|ground truth) )?(labels?|class(es)?|clusters?|targets?)( (id|name|true))?"
    r"|y( true)?|gt|gnd|(ground )?truth|cell type|.*[\W_]labels?"
)
REMARK = _compile(r" (notes?|remarks?|comments?|read me|about|legend|codebook|(data )?dictionary) ")
DATE_NAME = _compile(r"(.*[\W_])?(date|dob)([\W_].*)?")
UNASSIGNED_COUNT = _compile(
    r"_*(no_feature|too_low_aqual|not_aligned|alignment_not_unique)|__ambiguous"
    r"|n_(unmapped|multimapping|nofeature|ambiguous)|(?-i:UNMAPPED|UNINTEGRATED.*)"
)
LONG_FEATURE = _compile(rf"{FEATURE_ID.pattern}|{POSSIBLE_FEATURE_ID.pattern}|key|measure(ment)?|parameter|test")
LONG_VALUE = _compile(r"values?|counts?|expr(ession)?|abundance|intensity|conc(entration)?|result|npx|tpm|quantity")
LONG_VIEW = _compile(r"view|modality|omics?|layer|data type")

# Row names, or the column names of a transposed table.
_OLINK_FOOTER = "(max |plate )?lod|[lu]loq|missing data freq|normalization|assay warning|lowest quantifiable level"
SUMMARY_ROW = _compile(rf"((grand )?totals?|sum|mean|average|median|std|st dev|{_OLINK_FOOTER}) ")
CLASS_ROW = _compile(r" (labels?|class(es)?|groups?|conditions?|phenotypes?|factors|treatment) ")
SAMPLE_ACCESSION = _compile(
    r"(sample|subject|patient|donor|gsm|[sed]r[rsx]|samn) \d.*|(tcga|gtex)[\W_].*|(.*[^a-z])?[ACGT]{12,32}([^a-z].*)?"
    r"|.*\.(bam|cel|mzml|mzxml|raw|fastq)\b.*"
)
SAMPLE_NAME = _compile(
    rf"({_SAMPLE}|ctrl|control|treated|tumou?r|normal|wt|ko|rep|s|pt|id) \d.*|0\d{{2,}}|{SAMPLE_ACCESSION.pattern}"
)
FEATURE_ACCESSION = _compile(
    rf"({_FEATURE}|feat|prot|zotu) \d+|(ens[a-z]*[gtp]|cg|ilmn_|[nx][mrp]_|fbgn|wbgene|hmdb|at\dg|go:)\d{{5}}.*"
    r"|rs\d{4,}|.*_at|a_\d\d_p\d+|[a-z]{3} (mir|let) \d.*|chr\w+[:_-]\d+[_-]\d+|(sp|tr)\|.*|[a-z][\w-]*\|\d+"
    r"|.*\b[kdpgs]__.*|[ACGT]{40,}"
)
UNIPROT_ACCESSION = re.compile(r"([OPQ]\d[A-Z0-9]{3}\d|[A-NR-Z]\d([A-Z][A-Z0-9]{2}\d){1,2})([-;].*)?")
_DIMENSION = "var|col|column|dim|pc|comp|factor|emb|item|pixel|band|week|day|month|year|time|marker"
NUMBERED_FEATURE = _compile(rf"((?-i:[a-rt-z])|[fqvx]|{_DIMENSION})? [\d.]+")
# In a table with several measures per sample, the columns that hold the main one. The first that matches is used.
SAMPLE_MEASURES = ("LFQ intensity (.+)", "(.+) MaxLFQ Intensity", "Intensity (.+)", "(.+) Peak area")


def clean_text(text: str) -> str:
    """Strip padding, and give each accented letter one Unicode form."""
    return unicodedata.normalize("NFC", text.strip(WHITESPACE))


def normalize_name(name: str) -> str:
    """Return a key that is equal for names that differ only in case, spacing or character width."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def is_id_name(name: str) -> bool:
    return any(pattern.fullmatch(name) for pattern in (SAMPLE_ID, GENERIC_ID, OTHER_ID))


def find_reserved_names(names: list[str]) -> list[int]:
    """Return the indices of the column names that have a special meaning. One pass handles a million names."""
    rules = SAMPLE_ID, GENERIC_ID, OTHER_ID, ROW_NUMBER, FEATURE_ANNOTATION, LABEL, REMARK, DATE_NAME, UNASSIGNED_COUNT
    any_rule = f"^(?i:{'|'.join(rule.pattern for rule in rules)})$"
    matches = pc.indices_nonzero(pc.match_substring_regex(pa.array(names, pa.string()), any_rule))
    return [index for index in matches.to_pylist() if names[index]]


def compute_match_fraction(pattern: re.Pattern[str], names: list[str]) -> float:
    return sum(bool(pattern.fullmatch(name)) for name in names) / max(len(names), 1)


def make_names_unique(names: Iterable[str]) -> list[str]:
    """Number the repeats of a name, as pandas does: a, a.1, a.2."""
    repeat_counts: dict[str, int] = {}
    for name in names:
        unique_name = name
        while unique_name in repeat_counts:
            repeat_counts[name] += 1
            unique_name = f"{name}.{repeat_counts[name]}"
        repeat_counts[unique_name] = 0
    return list(repeat_counts)


def make_natural_sort_key(name: object) -> list[tuple[str, int]]:
    """Return a key that sorts x2 before x10."""
    return [(text.lower(), int(number or -1)) for text, number in re.findall(r"(\D*)(\d*)", str(name))]
