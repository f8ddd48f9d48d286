import io
import zipfile

import openpyxl
from openpyxl.xml.constants import SHARED_STRINGS, SHEET_MAIN_NS


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def save_as_excel_does(path, texts):
    """One column. Unlike openpyxl, spreadsheets keep all texts in one table, and give rows a height."""
    openpyxl.Workbook().save(empty := io.BytesIO())
    with zipfile.ZipFile(empty) as archive:
        parts = {name: archive.read(name).decode() for name in archive.namelist()}
    listed = f'<Override PartName="/xl/sharedStrings.xml" ContentType="{SHARED_STRINGS}"/></Types>'
    shared = "".join(f"<si><t>{each}</t></si>" for each in texts)
    rows = "".join(f'<row r="{i + 1}" ht="15"><c r="A{i + 1}" t="s"><v>{i}</v></c></row>' for i in range(len(texts)))
    parts["[Content_Types].xml"] = parts["[Content_Types].xml"].replace("</Types>", listed)
    parts["xl/sharedStrings.xml"] = f'<sst xmlns="{SHEET_MAIN_NS}">{shared}</sst>'
    parts["xl/worksheets/sheet1.xml"] = f'<worksheet xmlns="{SHEET_MAIN_NS}"><sheetData>{rows}</sheetData></worksheet>'
    with zipfile.ZipFile(path, "w") as archive:
        for name, text in parts.items():
            archive.writestr(name, text)
    return path
