# PIPELINE DEFINITION
# Name: report
# Description: Judge a fine-tune and show it on one page: the change, the checks, the rows and the inputs.
# Inputs:
#    evaluation: str
#    gate: str [Default: '']
#    gguf_export: str [Default: '']
#    min_improvement: float [Default: 0.0]
#    pvc_name: str [Default: 'kfp-finetune']
#    run_settings: str [Default: '{}']
#    s3_endpoint: str [Default: '']
#    s3_region: str [Default: '']
#    share_rows: bool [Default: False]
#    training: str
#    trials: str [Default: '']
# Outputs:
#    html: system.HTML
#    report: str
components:
  comp-report:
    executorLabel: exec-report
    inputDefinitions:
      parameters:
        evaluation:
          description: The output of evaluate.
          parameterType: STRING
        gate:
          defaultValue: ''
          description: 'The output of gate. Empty: compare only with the base model.'
          isOptional: true
          parameterType: STRING
        gguf_export:
          defaultValue: ''
          description: The output of export_gguf, to show its check and to publish
            and deliver it.
          isOptional: true
          parameterType: STRING
        min_improvement:
          defaultValue: 0.0
          description: 'Relative gain in held-out loss, or in the objective''s own
            metric, below which the run is rejected (0.05 is 5 percent). 0: the model
            must only not be worse than its base.'
          isOptional: true
          parameterType: NUMBER_DOUBLE
        pvc_name:
          defaultValue: kfp-finetune
          description: The PersistentVolumeClaim that holds the store.
          isOptional: true
          parameterType: STRING
        run_settings:
          defaultValue: '{}'
          description: The output of check_settings, or any JSON object of settings
            to list.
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
        share_rows:
          defaultValue: false
          description: 'Quote rows, answers and the system prompt in the report that
            KFP''s UI shows to all who can see the run: true or false. The report
            in the output always has them.'
          isOptional: true
          parameterType: BOOLEAN
        training:
          description: The output of train.
          parameterType: STRING
        trials:
          defaultValue: ''
          description: The output search of tune, to show its trials.
          isOptional: true
          parameterType: STRING
    outputDefinitions:
      artifacts:
        html:
          artifactType:
            schemaTitle: system.HTML
            schemaVersion: 0.0.1
          description: The page, for the Visualizations tab. It quotes no row unless
            share_rows is true.
      parameters:
        report:
          description: The folder with result.json and report.html.
          parameterType: STRING
deploymentSpec:
  executors:
    exec-report:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - report
        - --disable_artifact_previews
        command:
        - sh
        - -ec
        - 'program_path=$(mktemp -d)


          printf "%s" "$0" > "$program_path/ephemeral_component.py"

          _KFP_RUNTIME=true python3 -m kfp.dsl.executor_main                         --component_module_path                         "$program_path/ephemeral_component.py"                         "$@"

          '
        - 'from kfp_finetune.components.signatures import report

          '
        image: kfp-finetune:0.1.0
pipelineInfo:
  name: report
root:
  dag:
    outputs:
      artifacts:
        html:
          artifactSelectors:
          - outputArtifactKey: html
            producerSubtask: report
      parameters:
        report:
          valueFromParameter:
            outputParameterKey: report
            producerSubtask: report
    tasks:
      report:
        cachingOptions:
          enableCache: true
        componentRef:
          name: comp-report
        inputs:
          parameters:
            evaluation:
              componentInputParameter: evaluation
            gate:
              componentInputParameter: gate
            gguf_export:
              componentInputParameter: gguf_export
            min_improvement:
              componentInputParameter: min_improvement
            pvc_name:
              componentInputParameter: pvc_name
            run_settings:
              componentInputParameter: run_settings
            s3_endpoint:
              componentInputParameter: s3_endpoint
            s3_region:
              componentInputParameter: s3_region
            share_rows:
              componentInputParameter: share_rows
            training:
              componentInputParameter: training
            trials:
              componentInputParameter: trials
        taskInfo:
          name: report
  inputDefinitions:
    parameters:
      evaluation:
        description: The output of evaluate.
        parameterType: STRING
      gate:
        defaultValue: ''
        description: 'The output of gate. Empty: compare only with the base model.'
        isOptional: true
        parameterType: STRING
      gguf_export:
        defaultValue: ''
        description: The output of export_gguf, to show its check and to publish and
          deliver it.
        isOptional: true
        parameterType: STRING
      min_improvement:
        defaultValue: 0.0
        description: 'Relative gain in held-out loss, or in the objective''s own metric,
          below which the run is rejected (0.05 is 5 percent). 0: the model must only
          not be worse than its base.'
        isOptional: true
        parameterType: NUMBER_DOUBLE
      pvc_name:
        defaultValue: kfp-finetune
        description: The PersistentVolumeClaim that holds the store.
        isOptional: true
        parameterType: STRING
      run_settings:
        defaultValue: '{}'
        description: The output of check_settings, or any JSON object of settings
          to list.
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
      share_rows:
        defaultValue: false
        description: 'Quote rows, answers and the system prompt in the report that
          KFP''s UI shows to all who can see the run: true or false. The report in
          the output always has them.'
        isOptional: true
        parameterType: BOOLEAN
      training:
        description: The output of train.
        parameterType: STRING
      trials:
        defaultValue: ''
        description: The output search of tune, to show its trials.
        isOptional: true
        parameterType: STRING
  outputDefinitions:
    artifacts:
      html:
        artifactType:
          schemaTitle: system.HTML
          schemaVersion: 0.0.1
        description: The page, for the Visualizations tab. It quotes no row unless
          share_rows is true.
    parameters:
      report:
        description: The folder with result.json and report.html.
        parameterType: STRING
schemaVersion: 2.1.0
sdkVersion: kfp-2.18.2
