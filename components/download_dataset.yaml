# PIPELINE DEFINITION
# Name: download-dataset
# Description: Download a dataset, and any separate evaluation set, into the store.
# Inputs:
#    dataset: str [Default: '']
#    dataset_artifact: system.Dataset
#    dataset_split: str [Default: 'train']
#    dataset_subset: str [Default: '']
#    eval_dataset: str [Default: '']
#    eval_dataset_artifact: system.Dataset
#    eval_split: str [Default: '']
#    eval_subset: str [Default: '']
#    pvc_name: str [Default: 'kfp-finetune']
#    run_settings: str [Default: '']
#    s3_endpoint: str [Default: '']
#    s3_region: str [Default: '']
# Outputs:
#    dataset: str
#    eval_dataset: str
components:
  comp-download-dataset:
    executorLabel: exec-download-dataset
    inputDefinitions:
      artifacts:
        dataset_artifact:
          artifactType:
            schemaTitle: system.Dataset
            schemaVersion: 0.0.1
          description: 'In place of dataset: an artifact of your own step.'
          isOptional: true
        eval_dataset_artifact:
          artifactType:
            schemaTitle: system.Dataset
            schemaVersion: 0.0.1
          description: 'In place of eval_dataset: an artifact of your own step.'
          isOptional: true
      parameters:
        dataset:
          defaultValue: ''
          description: 'The rows to learn from, as CSV, JSON, Parquet, xlsx or text:
            s3://bucket/key, hf://org/name[@revision], pvc://claim/path, a file, a
            folder or a glob.'
          isOptional: true
          parameterType: STRING
        dataset_split:
          defaultValue: train
          description: The split of an hf:// dataset to learn from.
          isOptional: true
          parameterType: STRING
        dataset_subset:
          defaultValue: ''
          description: The subset (configuration) of an hf:// dataset that has several.
          isOptional: true
          parameterType: STRING
        eval_dataset:
          defaultValue: ''
          description: 'Separate rows to evaluate on. Empty: hold out part of the
            dataset.'
          isOptional: true
          parameterType: STRING
        eval_split:
          defaultValue: ''
          description: The split to evaluate on, of an hf:// eval_dataset or else
            of the dataset.
          isOptional: true
          parameterType: STRING
        eval_subset:
          defaultValue: ''
          description: The subset to evaluate on, where it is not dataset_subset.
          isOptional: true
          parameterType: STRING
        pvc_name:
          defaultValue: kfp-finetune
          description: The PersistentVolumeClaim that holds the store.
          isOptional: true
          parameterType: STRING
        run_settings:
          defaultValue: ''
          description: The output of check_settings. It sets each input that is left
            at its default.
          isOptional: true
          parameterType: STRING
        s3_endpoint:
          defaultValue: ''
          description: 'URL of an S3-compatible server such as MinIO. Empty: AWS_ENDPOINT_URL,
            or else AWS.'
          isOptional: true
          parameterType: STRING
        s3_region:
          defaultValue: ''
          description: 'Region of the bucket. Empty: AWS_REGION or AWS_DEFAULT_REGION.'
          isOptional: true
          parameterType: STRING
    outputDefinitions:
      parameters:
        dataset:
          description: The folder of the training files; a file that needs no download
            stays a file.
          parameterType: STRING
        eval_dataset:
          description: The same for the evaluation set. Empty if there is none.
          parameterType: STRING
deploymentSpec:
  executors:
    exec-download-dataset:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - download_dataset
        - --disable_artifact_previews
        command:
        - sh
        - -ec
        - 'program_path=$(mktemp -d)


          printf "%s" "$0" > "$program_path/ephemeral_component.py"

          _KFP_RUNTIME=true python3 -m kfp.dsl.executor_main                         --component_module_path                         "$program_path/ephemeral_component.py"                         "$@"

          '
        - 'from kfp_finetune.components.signatures import download_dataset

          '
        image: kfp-finetune:0.1.0
pipelineInfo:
  name: download-dataset
root:
  dag:
    outputs:
      parameters:
        dataset:
          valueFromParameter:
            outputParameterKey: dataset
            producerSubtask: download-dataset
        eval_dataset:
          valueFromParameter:
            outputParameterKey: eval_dataset
            producerSubtask: download-dataset
    tasks:
      download-dataset:
        cachingOptions:
          enableCache: true
        componentRef:
          name: comp-download-dataset
        inputs:
          artifacts:
            dataset_artifact:
              componentInputArtifact: dataset_artifact
            eval_dataset_artifact:
              componentInputArtifact: eval_dataset_artifact
          parameters:
            dataset:
              componentInputParameter: dataset
            dataset_split:
              componentInputParameter: dataset_split
            dataset_subset:
              componentInputParameter: dataset_subset
            eval_dataset:
              componentInputParameter: eval_dataset
            eval_split:
              componentInputParameter: eval_split
            eval_subset:
              componentInputParameter: eval_subset
            pvc_name:
              componentInputParameter: pvc_name
            run_settings:
              componentInputParameter: run_settings
            s3_endpoint:
              componentInputParameter: s3_endpoint
            s3_region:
              componentInputParameter: s3_region
        taskInfo:
          name: download-dataset
  inputDefinitions:
    artifacts:
      dataset_artifact:
        artifactType:
          schemaTitle: system.Dataset
          schemaVersion: 0.0.1
        description: 'In place of dataset: an artifact of your own step.'
        isOptional: true
      eval_dataset_artifact:
        artifactType:
          schemaTitle: system.Dataset
          schemaVersion: 0.0.1
        description: 'In place of eval_dataset: an artifact of your own step.'
        isOptional: true
    parameters:
      dataset:
        defaultValue: ''
        description: 'The rows to learn from, as CSV, JSON, Parquet, xlsx or text:
          s3://bucket/key, hf://org/name[@revision], pvc://claim/path, a file, a folder
          or a glob.'
        isOptional: true
        parameterType: STRING
      dataset_split:
        defaultValue: train
        description: The split of an hf:// dataset to learn from.
        isOptional: true
        parameterType: STRING
      dataset_subset:
        defaultValue: ''
        description: The subset (configuration) of an hf:// dataset that has several.
        isOptional: true
        parameterType: STRING
      eval_dataset:
        defaultValue: ''
        description: 'Separate rows to evaluate on. Empty: hold out part of the dataset.'
        isOptional: true
        parameterType: STRING
      eval_split:
        defaultValue: ''
        description: The split to evaluate on, of an hf:// eval_dataset or else of
          the dataset.
        isOptional: true
        parameterType: STRING
      eval_subset:
        defaultValue: ''
        description: The subset to evaluate on, where it is not dataset_subset.
        isOptional: true
        parameterType: STRING
      pvc_name:
        defaultValue: kfp-finetune
        description: The PersistentVolumeClaim that holds the store.
        isOptional: true
        parameterType: STRING
      run_settings:
        defaultValue: ''
        description: The output of check_settings. It sets each input that is left
          at its default.
        isOptional: true
        parameterType: STRING
      s3_endpoint:
        defaultValue: ''
        description: 'URL of an S3-compatible server such as MinIO. Empty: AWS_ENDPOINT_URL,
          or else AWS.'
        isOptional: true
        parameterType: STRING
      s3_region:
        defaultValue: ''
        description: 'Region of the bucket. Empty: AWS_REGION or AWS_DEFAULT_REGION.'
        isOptional: true
        parameterType: STRING
  outputDefinitions:
    parameters:
      dataset:
        description: The folder of the training files; a file that needs no download
          stays a file.
        parameterType: STRING
      eval_dataset:
        description: The same for the evaluation set. Empty if there is none.
        parameterType: STRING
schemaVersion: 2.1.0
sdkVersion: kfp-2.18.2
