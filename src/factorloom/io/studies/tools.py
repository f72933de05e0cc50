"""What known programs write. A new one needs a line here, and no code."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Tool:
    """A table with a row for each feature or, if it is long, for each feature and sample."""

    name: str
    has: str  # the columns that it is known by, between bars. The first names the features.
    samples: tuple[str, ...] = (".+",)  # patterns for the samples' columns, the best first
    others: str = ""  # a pattern for further columns of numbers that describe the features
    value: str = ""  # the measurement, where a file is one sample or the table is long
    sample: str = ""  # the samples of a long table
    detail: str = ""  # what tells apart a long table's features of one name
    drop: Mapping[str, str] = field(default_factory=dict)  # rows to leave out: a column's pattern
    missing: tuple[str, ...] = ()
    zero_is_missing: bool = False
    estimates_counts: bool = False


# Rows that HTSeq and STAR add to the counts, and the header that STAR leaves out.
SUMMARY_ROWS = "__[a-z]|N_(?:unmapped|multimapping|noFeature|ambiguous)$"
STAR_COLUMNS = ("gene_id", "unstranded", "stranded_first", "stranded_second")
_DECOYS = dict.fromkeys(
    ("Reverse", "Decoy", "Potential contaminant", "Contaminant", "Only identified by site"), r"\+"
) | {"Protein IDs": "REV__|CON__", "Majority protein IDs": "REV__|CON__"}
_MAXQUANT = (
    r"LFQ.intensity.+",
    r"Reporter.intensity.corrected.\d+\D.+",
    r"Reporter.intensity.corrected.+",
    r"Intensity.+",
    r"iBAQ.(?!peptides).+",
)
_FRAGPIPE = (".+ MaxLFQ Intensity", ".+(?<!Unique)(?<!Total) Intensity")
_DIANN = r"N\.(Proteotypic\.)?Sequences|Proteotypic|Precursor\.Charge"
_OLINK = {"SampleType": ".*CONTROL", "AssayType": ".*_ctrl", "SampleID": "CONTROL_SAMPLE"}
_PEAKS = (".+ Peak area", ".+ Peak height", "datafile:.+:area")
_PG = (r".+\.PG\.Quantity",)

# fmt: off
TOOLS = (
    Tool("MaxQuant", "Protein IDs", _MAXQUANT, drop=_DECOYS, zero_is_missing=True),
    Tool("MaxQuant", "Majority protein IDs", _MAXQUANT, drop=_DECOYS, zero_is_missing=True),
    Tool("FragPipe", "Protein|Protein ID", _FRAGPIPE, drop={"Protein": "rev_|contam_"},
         zero_is_missing=True),
    Tool("DIA-NN", "Protein.Group|Run|PG.MaxLFQ", value="PG.MaxLFQ", sample="Run",
         zero_is_missing=True),
    Tool("DIA-NN", "Precursor.Id|Protein.Group", others=_DIANN, zero_is_missing=True),
    Tool("DIA-NN", "Protein.Group", others=_DIANN, zero_is_missing=True),
    Tool("Spectronaut", "PG.ProteinGroups|R.FileName", value="PG.Quantity", sample="R.FileName",
         missing=("Filtered",)),
    Tool("Spectronaut", "PG.ProteinGroups", _PG, missing=("Filtered",)),
    Tool("Spectronaut", "PG.ProteinAccessions", _PG, missing=("Filtered",)),
    Tool("Olink", "Assay|OlinkID|SampleID", value="NPX", sample="SampleID", detail="OlinkID",
         drop=_OLINK),
    Tool("MZmine", "row ID|row m/z", _PEAKS, zero_is_missing=True),
    Tool("MZmine", "id|mz|rt", _PEAKS, zero_is_missing=True),
    Tool("featureCounts", "Geneid|Chr|Start|End|Strand|Length"),
    Tool("salmon", "Name|EffectiveLength|NumReads", value="NumReads", estimates_counts=True),
    Tool("kallisto", "target_id|eff_length|est_counts", value="est_counts", estimates_counts=True),
    Tool("RSEM", "transcript_id|IsoPct", value="expected_count", estimates_counts=True),
    Tool("RSEM", "gene_id|expected_count", value="expected_count", estimates_counts=True),
    Tool("STAR", "gene_id|unstranded|stranded_first", value="unstranded"),
    Tool("cBioPortal", "Hugo_Symbol|Entrez_Gene_Id"),
)
# fmt: on
