# Builds the transformers that put alerts.yaml, a plain Prometheus rule file, into the PrometheusRule.
# Kustomize reads only files below this directory, so compose/alerts.yaml is a symbolic link to the one here.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources: [transformers.yaml]

configMapGenerator:
  - name: rule-file
    files: [rules=alerts.yaml]

# Appends the file's text to the first transformer's patch.
replacements:
  - source: {kind: ConfigMap, name: rule-file, fieldPath: data.rules}
    targets:
      - select: {name: add-groups}
        fieldPaths: [patch]
        options: {delimiter: "# Rule file:\n", index: 1}

# Removes the ConfigMap, because the result may contain only transformers. Unlike `patches`, this runs last.
transformers:
  - |
    apiVersion: builtin
    kind: PatchTransformer
    metadata: {name: remove-rule-file}
    patch: '{apiVersion: v1, kind: ConfigMap, metadata: {name: rule-file}, $patch: delete}'
