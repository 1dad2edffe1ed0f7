from deploy.generate.files import generated_files

for path, content in generated_files().items():
    path.write_text(content)
    print(path)
