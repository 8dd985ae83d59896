# PIPELINE DEFINITION
# Name: deliver
# Description: Copy the model and its report into the output folder. Fails if the run is rejected.
# Inputs:
#    output: str
#    pvc_name: str [Default: 'kfp-finetune']
#    report: str
#    run_settings: str [Default: '']
#    s3_endpoint: str [Default: '']
#    s3_region: str [Default: '']
#    training: str
# Outputs:
#    output: str
components:
  comp-deliver:
    executorLabel: exec-deliver
    inputDefinitions:
      parameters:
        output:
          description: The folder, pvc://claim/path or s3://bucket/prefix to fill.
          parameterType: STRING
        pvc_name:
          defaultValue: kfp-finetune
          description: The PersistentVolumeClaim that holds the store.
          isOptional: true
          parameterType: STRING
        report:
          description: The output of publish, or of report.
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
        training:
          description: The output of train.
          parameterType: STRING
    outputDefinitions:
      parameters:
        output:
          description: The folder with model/, adapter/, metrics.jsonl, result.json
            and report.html.
          parameterType: STRING
deploymentSpec:
  executors:
    exec-deliver:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - deliver
        - --disable_artifact_previews
        command:
        - sh
        - -ec
        - 'program_path=$(mktemp -d)


          printf "%s" "$0" > "$program_path/ephemeral_component.py"

          _KFP_RUNTIME=true python3 -m kfp.dsl.executor_main                         --component_module_path                         "$program_path/ephemeral_component.py"                         "$@"

          '
        - 'from kfp_finetune.components.signatures import deliver

          '
        image: kfp-finetune:0.1.0
pipelineInfo:
  name: deliver
root:
  dag:
    outputs:
      parameters:
        output:
          valueFromParameter:
            outputParameterKey: output
            producerSubtask: deliver
    tasks:
      deliver:
        cachingOptions:
          enableCache: true
        componentRef:
          name: comp-deliver
        inputs:
          parameters:
            output:
              componentInputParameter: output
            pvc_name:
              componentInputParameter: pvc_name
            report:
              componentInputParameter: report
            run_settings:
              componentInputParameter: run_settings
            s3_endpoint:
              componentInputParameter: s3_endpoint
            s3_region:
              componentInputParameter: s3_region
            training:
              componentInputParameter: training
        taskInfo:
          name: deliver
  inputDefinitions:
    parameters:
      output:
        description: The folder, pvc://claim/path or s3://bucket/prefix to fill.
        parameterType: STRING
      pvc_name:
        defaultValue: kfp-finetune
        description: The PersistentVolumeClaim that holds the store.
        isOptional: true
        parameterType: STRING
      report:
        description: The output of publish, or of report.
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
      training:
        description: The output of train.
        parameterType: STRING
  outputDefinitions:
    parameters:
      output:
        description: The folder with model/, adapter/, metrics.jsonl, result.json
          and report.html.
        parameterType: STRING
schemaVersion: 2.1.0
sdkVersion: kfp-2.18.2
